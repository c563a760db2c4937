"""`protect`: puts rules on an installed unit, and takes them off again."""
