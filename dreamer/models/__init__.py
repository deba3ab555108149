"""The networks of an agent."""
