"""What recorded sessions paid, beside what they would have paid and missed with keepline."""
