"""Values and their validation: messages, states, cards, addresses and schemas."""
