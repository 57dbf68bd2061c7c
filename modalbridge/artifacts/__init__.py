"""Result records, weight file headers and the stage cache."""
