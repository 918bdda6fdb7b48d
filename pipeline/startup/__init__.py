"""What a prompt spends before the first word: tools, skills and memory."""
