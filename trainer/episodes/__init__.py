"""Episodes of several turns: agents, their conversations with the policy, and their tools."""
