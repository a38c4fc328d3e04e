"""The Responses API. A request becomes a chat, and the chat's one choice becomes output items."""
