"""Pages that show a deployment and its sessions to a person. Not public interface."""
