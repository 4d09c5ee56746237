"""Tools that the policy calls: functions, verl's classes and MCP servers, and the loop that runs them."""
