"""When and where drafting happens."""
