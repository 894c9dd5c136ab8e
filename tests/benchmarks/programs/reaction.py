"""A reaction-diffusion pattern, stepped in place by a method."""

import numpy as np


def laplacian(z):
    return np.roll(z, 1, 0) + np.roll(z, -1, 0) + np.roll(z, 1, 1) + np.roll(z, -1, 1) - 4 * z


class Dish:
    def __init__(self, size):
        y, x = np.mgrid[-1 : 1 : size * 1j, -1 : 1 : size * 1j]
        self.v = 0.1 + 0.15 * np.exp(-8 * (x**2 + 2 * y**2))
        self.u = 1 - 2 * self.v

    def step(self):
        reacting = self.u * self.v**2
        self.u += 0.16 * laplacian(self.u) - reacting + 0.035 * (1 - self.u)
        self.v += 0.08 * laplacian(self.v) + reacting - 0.095 * self.v


def main():
    dish = Dish(600)
    for _ in range(600):
        dish.step()
    print(dish.u.mean(), dish.v.mean(), dish.v.max())


if __name__ == "__main__":
    main()
