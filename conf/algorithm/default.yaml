# Set this to grpo. The default is verl's, gae, which needs a critic and is refused.
adv_estimator: gae
# Divide a group's advantages by the standard deviation of its scores. Dr. GRPO turns this off.
norm_adv_by_std_in_grpo: true
# What is added to that standard deviation.
adv_epsilon: 1.0e-6
