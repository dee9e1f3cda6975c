"""Messages to tokens by the model's template, and tokens back to text, thinking and tool calls."""
