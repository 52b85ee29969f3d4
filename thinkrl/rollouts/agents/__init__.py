"""Training an agent that speaks OpenAI's chat API, through an endpoint that records its calls."""
