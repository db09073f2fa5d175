"""Setting a method's real steps and rows beside those that are claimed for it."""
