"""What a prompt spends before the first word: system text, tools, skills and memory."""
