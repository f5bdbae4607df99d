"""The lp norm of each row of a matrix, and its proximal map, for every p from 1 to infinity."""

import numpy as np

from mtl_ppl.data.columns import Floats

# Past this exponent a norm is the maximum to about 1e-9, and powers lose their precision.
_AS_INFINITE = 1e10
_MOST_NEWTON_STEPS = 100
_TINY = 1e-300


def conjugate(p: float) -> float:
    """Return the exponent q of the dual norm: 1/p + 1/q = 1."""
    return np.inf if p == 1 else 1.0 if p == np.inf else p / (p - 1)


def row_norms(rows: Floats, p: float) -> Floats:
    """Return the lp norm of each row."""
    if p == 2:
        return np.sqrt(np.einsum("fk,fk->f", rows, rows))
    sizes = np.abs(rows)
    if p == 1:
        return sizes.sum(axis=1)
    peak = sizes.max(axis=1)
    if p > _AS_INFINITE:
        return peak
    sizes /= np.maximum(peak, _TINY)[:, None]
    return peak * np.power(sizes, p, out=sizes).sum(axis=1) ** (1 / p)


def shrink(rows: Floats, steps: Floats, p: float, guess: Floats) -> Floats:
    """Return for each row v the x that minimises Σ (x - v)² / (2 steps) + ‖x‖ₚ.

    `steps` has a value per entry, or one column. A `guess` at the result only saves time.
    """
    q = conjugate(p)
    if q > _AS_INFINITE:
        return rows - np.clip(rows, -steps, steps)
    if p > _AS_INFINITE:
        cap = _cap(np.abs(rows), np.broadcast_to(steps, rows.shape))
        return np.clip(rows, -cap, cap)
    if p == 2 and steps.shape[1] == 1:
        return rows * (1 - steps / np.maximum(row_norms(rows, 2)[:, None], steps))
    result = np.zeros_like(rows)
    kept = row_norms(rows / steps, q) > 1
    if kept.any():
        v, t = rows[kept], steps[kept]
        norm = row_norms(guess[kept], p)[:, None]
        result[kept] = _euclidean(v, t, norm) if p == 2 else _general(v, t, norm, p)
    return result


def _cap(v: Floats, t: Floats) -> Floats:
    """Return the s ≥ 0 at which Σ max(v - s, 0) / t = 1."""
    order = np.arange(len(v))[:, None], np.argsort(-v, axis=1)
    v, t = v[order], t[order]
    levels = (np.cumsum(v / t, axis=1) - 1) / np.cumsum(1 / t, axis=1)
    return levels.max(axis=1, initial=0.0, keepdims=True)


def _euclidean(v: Floats, t: Floats, s: Floats) -> Floats:
    """Find s = ‖x‖ in x = s v / (s + t). 1 / ‖v / (s + t)‖ is concave, so Newton is safe."""
    for _ in range(_MOST_NEWTON_STEPS):
        total = s + t
        squares = (v / total) ** 2
        length = np.sqrt(squares.sum(axis=1, keepdims=True))
        slope = (squares / total).sum(axis=1, keepdims=True)
        s = np.maximum(s + (length - 1) * length**2 / slope, 0.0)
        if np.abs(length - 1).max() < 1e-9:
            break
    return s * v / (s + t)


def _general(v: Floats, t: Floats, s: Floats, p: float) -> Floats:
    """Solve s u + t uᵖ⁻¹ = |v| and Σ uᵖ = 1 for s = ‖x‖ₚ and u = |x| / s.

    Newton's method on 1 / ‖u‖ₚ finds s, inside a bracket. Logarithms keep any power finite.
    """
    log_v = np.log(np.maximum(np.abs(v), _TINY))
    log_t = np.log(t) - log_v
    low, high = np.zeros_like(s), row_norms(v, p)[:, None]
    rounding = 1e-14 * high
    s = np.where((s > 0) & (s < high), s, high)
    log_u = np.zeros_like(v)
    for _ in range(_MOST_NEWTON_STEPS):
        log_u, fraction, slope = _solve_entries(np.log(s) - log_v, log_t, log_u, p)
        peak = log_u.max(axis=1, keepdims=True)
        powers = np.exp(p * (log_u - peak))
        total = powers.sum(axis=1, keepdims=True)
        sensitivity = fraction / slope  # -∂ log u / ∂ log s
        log_norm = peak + np.log(total) / p
        low, high = np.where(log_norm > 0, s, low), np.where(log_norm > 0, high, s)
        rate = (powers * sensitivity).sum(axis=1, keepdims=True) / total
        step = s * np.expm1(log_norm) / np.maximum(rate, _TINY)
        done = (p * np.abs(log_norm) < 1e-11) | (np.minimum(np.abs(step), high - low) < rounding)
        if done.all():
            break
        inside = (low < s + step) & (s + step < high)
        moved = np.where(done, s, np.where(inside, s + step, (low + high) / 2))
        log_u = log_u - sensitivity * np.log(moved / s)
        s = moved
    # Near p = 1 most entries all but vanish, and subnormal numbers would slow every product.
    return np.where(fraction > 1e-16, fraction * v, 0.0)


def _solve_entries(a: Floats, b: Floats, w: Floats, p: float) -> tuple[Floats, Floats, Floats]:
    """Solve exp(a + w) + exp(b + (p - 1) w) = 1 by Newton's method on its convex logarithm.

    Returns w, the first term, and the slope in w.
    """
    most = np.minimum(-a, -b / (p - 1))
    w = np.clip(w, np.minimum(-a - 1, (-b - 1) / (p - 1)), most)
    for _ in range(_MOST_NEWTON_STEPS):
        first, second = np.exp(a + w), np.exp(b + (p - 1) * w)
        total = first + second
        residual = np.log(total)
        slope = (first + (p - 1) * second) / total
        w = np.minimum(w - residual / slope, most)
        if np.abs(residual).max() < 1e-12:
            break
    return w, np.exp(a + w), slope
