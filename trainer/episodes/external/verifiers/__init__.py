"""verifiers' environments. Only `older`, `newer` and `chat_harness` import that optional library."""
