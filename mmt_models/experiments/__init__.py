"""`mmt reproduce`: the papers' tables, beside our own figures."""
