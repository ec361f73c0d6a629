"""What learners train on: minibatches, transitions and windows."""
