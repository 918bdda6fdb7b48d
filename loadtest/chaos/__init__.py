"""Publishing while workers and servers are killed, and checking afterwards that nothing acknowledged was harmed."""
