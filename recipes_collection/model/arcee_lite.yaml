# @package recipes.model
name_or_path: arcee-ai/arcee-lite
