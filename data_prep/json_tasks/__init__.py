"""The tasks of data_prep.json_output."""
