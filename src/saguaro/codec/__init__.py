"""OpenAI's requests and replies, for batch files and the server alike. Other protocols build on their parts."""
