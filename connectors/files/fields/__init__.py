"""Fields that take more than one cell to read: wide and missing columns, distributions and exports."""
