"""Agents that were written for something else: OpenAI's endpoint, TRL or verifiers."""
