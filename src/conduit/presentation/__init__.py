"""Text for people and models: statuses, prompts and error hints."""
