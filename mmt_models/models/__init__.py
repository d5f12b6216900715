"""The interfaces of a model, the table of systems, and the parts that systems are built from."""
