"""What an agent learns from its finished tasks, and how that decides its later prompts."""
