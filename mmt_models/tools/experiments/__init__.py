"""`mmt reproduce`: tables of systems, trained and scored."""
