"""From a conversation to a prompt, and from a reply's text to events. It knows no wire format."""
