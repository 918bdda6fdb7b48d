"""Publishing while processes, files, disks and links fail, and checking that nothing acknowledged was harmed."""
