"""The built-in rules. registry.py lists them, and says how to add one."""

# The reward component that is 1 where a response used up a rule's time, memory or recursion depth.
EXHAUSTED = "rule_exhausted"
