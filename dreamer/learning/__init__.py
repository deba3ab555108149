"""The objective and the learner that steps it. Needs only torch and tensordict."""
