"""What every stage needs: errors, files and worker processes."""
