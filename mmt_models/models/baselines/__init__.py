"""The systems that the papers compare with. Like a plug-in, each uses only the public names."""
