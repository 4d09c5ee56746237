# Required. A parquet, JSON, CSV or TSV file, a pattern such as data/*.csv, a folder in the hub's layout or
# from save_to_disk, or a hub name; or a list of them. A folder or hub name may end in :SUBSET:SPLIT.
# builtin:json_output/train and builtin:json_output/test name the generated JSON task.
train_files: null
# The same, for validation. The split is validation, or else test, unless one is named.
val_files: null
# In place of val_files, the share of the training rows to hold out for validation, chosen by their prompts.
val_fraction: null
# The column that holds the prompt: a list of messages, or plain text.
prompt_key: prompt
# The column that holds a row's images, as bytes or local paths: one for each <image> in the prompt.
image_key: images
# The column that holds the schemas of a row's tools, for the chat template. With null, none is read.
tools_key: tools
# Make a plain-text prompt a user's message, so that it gets the chat template.
text_as_user_message: false
# A system message to put before every prompt's messages.
system_prompt: null
# The column, or column.field, that holds the ground truth. With null: reward_model.ground_truth,
# or else the only one of answer, ground_truth and solution.
ground_truth_key: null
# Further columns that rewards get, in extra_info under their names.
extra_keys: []
# Prompts per step. An epoch's last, partial batch is dropped.
train_batch_size: 1024
# Groups that one round samples where groups are filtered. With null, train_batch_size.
gen_batch_size: null
# Tokens, counted after the chat template, with the generation prompt.
max_prompt_length: 512
# Tokens, with the end token.
max_response_length: 512
# Drop training and validation rows whose prompt is too long.
filter_overlong_prompts: false
# For a prompt that is too long and not dropped: error (at start), left (keep the end),
# right (keep the start) or middle (keep both ends). The generation prompt always stays.
truncation: error
# Visit the training rows in a new random order each epoch.
shuffle: true
# Seeds the order and the choice of rows. With null, trainer.seed does.
seed: null
# Training rows to keep, before the length filter: random ones with shuffle, else the first. -1 keeps all.
train_max_samples: -1
# The same, for validation rows.
val_max_samples: -1
# Free-form: variables for the chat template, such as enable_thinking.
apply_chat_template_kwargs: {}
# Checks to leave out, where the difference is meant: template (it shows the whole conversation),
# special_tokens (no message holds one that ends or begins a turn), tokenizer (it keeps the text).
skip_prompt_checks: []
# Free-form: settings for the model's image processor, such as do_image_splitting or size.
mm_processor_kwargs: {}
# Where the token ids of large data (10,000 rows or 10 MB of prompts) are kept for the next start.
# With null they are not kept.
cache_dir: ${oc.env:XDG_CACHE_HOME,'~/.cache'}/cohort/tokens
