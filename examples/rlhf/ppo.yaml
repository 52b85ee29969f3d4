# Stage 3: train an adapter on the SFT model against the reward model. The critic starts from that.
model: {name: runs/rlhf/sft/model}
algorithm:
  name: ppo
  learning_rate: 5.0e-5
  kl_coef: 0.05
  critic_model: runs/rlhf/reward_model/model
peft: {method: lora, r: 16}
data: {train: builtin:arithmetic, eval_rows: 100}
rewards:
  - {name: reward_model, model: runs/rlhf/reward_model/model}
  - {name: math, weight: 0.0}  # only logged, to show whether the learnt reward is the true one
rollout: {prompts_per_step: 8, samples_per_prompt: 4, max_new_tokens: 16}
train: {steps: 6, output_dir: runs/rlhf/ppo}
