"""An operation on an array that is split over several devices."""
