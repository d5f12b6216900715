"""Making feature stores: from pictures, from other toolkits' files and from arrays."""
