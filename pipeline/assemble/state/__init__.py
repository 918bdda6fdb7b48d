"""What the fold works with: the view, the policy and the frame."""
