"""DQN on CartPole: a gymnasium environment, a replay buffer and a target network, resumed in mid-episode.

python examples/dqn.py
"""

import argparse
import copy

import gymnasium as gym
import numpy as np
import torch
from torch import nn
from torch.nn.functional import smooth_l1_loss

import steadyloop as sl

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--folder", default="runs/dqn")
parser.add_argument("--env", default="CartPole-v1", help="one with a vector of observations and discrete actions")
parser.add_argument("--steps", type=int, default=20_000)
parser.add_argument("--warm-up", type=int, default=500, help="steps that only fill the buffer")
parser.add_argument("--explore", type=int, default=4000, help="steps over which random actions become rare")
parser.add_argument("--capacity", type=int, default=20_000)
parser.add_argument("--batch-size", type=int, default=64)
parser.add_argument("--sync-every", type=int, default=100)
parser.add_argument("--gamma", type=float, default=0.99)
parser.add_argument("--lr", type=float, default=5e-4)
parser.add_argument("--seed", type=int, default=0)
args = parser.parse_args()


class ReplayBuffer:
    """An ordinary class, which knows nothing of checkpoints."""

    def __init__(self, capacity, width, seed):
        self.observations, self.following = np.zeros((2, capacity, width), np.float32)
        self.rewards, self.ends = np.zeros((2, capacity), np.float32)
        self.actions = np.zeros(capacity, np.int64)
        self.added, self.rng = 0, np.random.default_rng(seed)

    def columns(self):
        return self.observations, self.actions, self.rewards, self.following, self.ends

    def add(self, *transition):
        for column, value in zip(self.columns(), transition, strict=True):
            column[self.added % len(column)] = value
        self.added += 1

    def sample(self, count, device):
        rows = self.rng.integers(min(self.added, len(self.actions)), size=count)
        return [torch.from_numpy(column[rows]).to(device) for column in self.columns()]


with sl.Run(args.folder, config=args, seed=args.seed, deterministic=True) as run:
    env = gym.wrappers.RecordEpisodeStatistics(gym.make(args.env))
    env.action_space.seed(args.seed)
    # It is carried from one step to the next, so it cannot be a local variable.
    run.state["observation"], _ = env.reset(seed=args.seed)

    width, actions = env.observation_space.shape[0], int(env.action_space.n)
    layers = nn.Linear(width, 128), nn.ReLU(), nn.Linear(128, 128), nn.ReLU(), nn.Linear(128, actions)
    q = nn.Sequential(*layers).to(run.device)
    target = copy.deepcopy(q).requires_grad_(False)
    opt = torch.optim.Adam(q.parameters(), args.lr)
    buffer = ReplayBuffer(args.capacity, width, args.seed)
    run.track(q=q, target=target, opt=opt, env=sl.attributes(env), buffer=sl.attributes(buffer))

    for step in run.steps(args.steps):
        observation = run.state["observation"]
        if torch.rand(()) < max(0.05, 1 - step / args.explore):
            action = env.action_space.sample()
        else:
            with torch.no_grad():
                action = q(torch.as_tensor(observation, device=run.device)).argmax().item()
        following, reward, terminated, truncated, info = env.step(action)
        buffer.add(observation, action, reward, following, terminated)
        if terminated or truncated:
            run.log(episode_return=info["episode"]["r"])
            following, _ = env.reset()
        run.state["observation"] = following

        if step >= args.warm_up:
            before, taken, rewards, after, ends = buffer.sample(args.batch_size, run.device)
            goal = rewards + args.gamma * (1 - ends) * target(after).amax(1)
            loss = smooth_l1_loss(q(before).gather(1, taken[:, None])[:, 0], goal)
            opt.zero_grad()
            loss.backward()
            opt.step()
            run.log(loss=loss)
        if (step + 1) % args.sync_every == 0:
            target.load_state_dict(q.state_dict())

    run.print(f"Mean return of the last {len(env.return_queue)} episodes: {np.mean(env.return_queue):.1f}")
