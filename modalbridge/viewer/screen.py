"""Layout and rendering of the viewer's screen."""

import math
from statistics import fmean

from PIL import Image

from ..config.specs import DiscreteActions
from ..utils.text import join_names
from .canvas import Box, Canvas, enhance_contrast
from .colors import AMBER, BACKGROUND, BLACK, BLUE, CARD, DIM, GRAY, GREEN, RED, TRACK, WHITE, Color
from .game import BLACKOUT_KEY, EpisodeResult, Game
from .policy_inspector import ActionScores, Preview, is_image

# In pixels. Video encoders require multiples of 16.
WIDTH, HEIGHT, KEY_HINTS_HEIGHT = 1024, 560, 32
MARGIN, GAP, PADDING, TITLE_HEIGHT = 16, 12, 8, 34
MAX_ROWS, MAX_ROW_HEIGHT = 10, 28

_BODY = Box(MARGIN, 82, 684, 462)
_SENSORS = Box(_BODY.right + GAP, _BODY.y, 296, 240)
_ACTIONS = Box(_SENSORS.x, _SENSORS.bottom + GAP, _SENSORS.width, 210)


def draw_screen(game: Game, show_keys: bool = False) -> Image.Image:
    """Render the current state of `game` to an RGB image. `show_keys` adds the key bindings."""
    canvas = Canvas(WIDTH, HEIGHT + KEY_HINTS_HEIGHT * show_keys)
    _draw_header(canvas, game)
    panels = _BODY.split_grid(1 + game.inspector.can_generate, 1, GAP)
    _draw_world(canvas, game, _draw_panel(canvas, panels[0], "The world"))
    if game.inspector.can_generate:
        _draw_generated(canvas, game, panels[1])
    _draw_sensors(canvas, game, _draw_panel(canvas, _SENSORS, "What the agent is given"), show_keys)
    _draw_actions(canvas, game)
    if show_keys:
        _draw_key_hints(canvas, game)
    return canvas.image


def _draw_panel(canvas: Canvas, box: Box, title: str, color: Color = GRAY) -> Box:
    """Draw a panel's background and `title`, and return its content area."""
    canvas.fill_box(box, CARD, 8)
    x, y = box.x + GAP, box.y + TITLE_HEIGHT // 2
    canvas.draw_text(title, x, y, 16, color, limit=box.width - 2 * GAP)
    return box.trim_margin(PADDING, TITLE_HEIGHT)


def _draw_header(canvas: Canvas, game: Game) -> None:
    inspector, recipe = game.inspector, game.recipe
    if game.is_manual:
        used = [name for name in inspector.enabled if name not in inspector.blacked_out]
    else:
        used = inspector.active_modalities if inspector.has_latent else inspector.enabled
    suffix = " alone" if len(used) < len(inspector.modalities) else ""
    inputs = f"by {join_names(used)}{suffix}" if used else "with no sensor"
    if game.is_manual:
        status, color = "You play", AMBER
    elif inspector.has_input:
        status, color = "The agent plays", BLUE if suffix else WHITE
    else:
        status, color = "The agent cannot play", RED
    canvas.draw_text(f"{status} {inputs}", MARGIN, 32, 28, color, limit=_BODY.width)
    caption = f"{recipe.method} learned {game.task} from {join_names(recipe.protocol.config.train)}"
    canvas.draw_text(caption, MARGIN + 1, 62, 15, GRAY, limit=_BODY.width)

    canvas.draw_text(_format_results(game), WIDTH - MARGIN, 34, 20, WHITE, 1, _SENSORS.width)
    progress = f"frame {game.env_step}    return {game.episode_return:,.1f}"
    canvas.draw_text(progress, WIDTH - MARGIN, 62, 15, GRAY, 1)


def _format_results(game: Game) -> str:
    parts = []
    for label, is_manual in (("Agent", False), ("You", True)):
        if results := [result for result in game.results if result.is_manual == is_manual]:
            mean = f"{fmean(result.episode_return for result in results):,.1f} on average"
            wins = f"{sum(bool(result.won) for result in results)} of {len(results)} won"
            parts.append(f"{label}: {mean if results[0].won is None else wins}")
    return "    ".join(parts)


def _draw_world(canvas: Canvas, game: Game, box: Box) -> None:
    canvas.fill_box(box, BLACK)
    if game.is_render_hidden and not game.result:
        canvas.draw_paragraph("Lights out", box, 18, DIM)
    else:
        canvas.draw_image(game.image, box)
    if banner := _format_banner(game):
        (x, y), (text, color) = box.center, banner
        canvas.fill_box(Box(x - 130, y - 30, 260, 60), CARD, 8)
        canvas.draw_text(text, x, y, 28, color, 0.5, 240)


def _format_banner(game: Game) -> tuple[str, Color] | None:
    match game.result:
        case EpisodeResult(won=None):
            return f"Return {game.episode_return:,.1f}", WHITE
        case EpisodeResult(won=won):
            text = ("Won" if won else "Lost") + " in the dark" * game.is_render_hidden
            return text, GREEN if won else RED
    return ("Paused", WHITE) if game.is_paused else None


def _draw_generated(canvas: Canvas, game: Game, panel: Box) -> None:
    inspector, sources = game.inspector, game.inspector.active_modalities
    title = f"Imagined {inspector.target}" + (f" from {join_names(sources)}" if sources else "")
    box = _draw_panel(canvas, panel, title, GRAY if inspector.target in sources else BLUE)
    canvas.fill_box(box, BACKGROUND)
    if game.is_manual and game.is_render_hidden:
        canvas.draw_paragraph("Hidden while you play in the dark", box, 16, DIM)
    elif (preview := inspector.generate_preview()) is None:
        canvas.draw_paragraph("No usable sensor", box, 16, DIM)
    else:
        box = box if is_image(preview) else box.trim_margin(2 * GAP)
        _draw_preview(canvas, preview, box, BLUE, smooth=True)


def _draw_sensors(canvas: Canvas, game: Game, box: Box, show_keys: bool) -> None:
    inspector, count = game.inspector, len(game.inspector.modalities)
    columns = math.ceil(math.sqrt(count))
    cells = box.split_grid(columns, math.ceil(count / columns), PADDING)
    for number, (name, cell) in enumerate(zip(inspector.modalities, cells, strict=False), start=1):
        is_enabled, x, y = name in inspector.enabled, cell.x + 4, cell.bottom - 10
        if show_keys and number < 10:
            x = canvas.draw_key(str(number), cell.x, y) + 6
        canvas.draw_text(name, x, y, 14, WHITE if is_enabled else DIM, limit=cell.right - x)
        view = cell._replace(height=max(cell.height - 24, 12))
        canvas.fill_box(view, BACKGROUND)
        if is_enabled:
            _draw_preview(canvas, inspector.preview_input(name), view.trim_margin(4), GREEN)
        if (status := inspector.status.get(name, "off")) != "used":
            canvas.fill_box(view._replace(y=view.center[1] - 12, height=24), BACKGROUND)
            canvas.draw_text(status, *view.center, 16, RED, 0.5, view.width)


def _draw_preview(
    canvas: Canvas, preview: Preview, box: Box, color: Color, smooth: bool = False
) -> None:
    if isinstance(preview, str):
        canvas.draw_paragraph(preview, box, 24 if smooth else 14, color)
    elif is_image(preview):
        canvas.draw_image(enhance_contrast(preview.numpy()), box, color, smooth)
    else:
        canvas.draw_bars(preview, box, color)


def _draw_actions(canvas: Canvas, game: Game) -> None:
    """Draw a bar per action, or the action's key bindings under manual control."""
    title = "Your keys" if game.is_manual else "Action"
    if scores := None if game.is_manual else game.inspector.compute_action_scores():
        title = "Action probabilities" if scores.are_probabilities else "Action values"
    box = _draw_panel(canvas, _ACTIONS, title)
    controls, action = list(enumerate(game.controls.items())), game.agent_action
    is_discrete = isinstance(game.spec.actions, DiscreteActions)
    selected = int(action) if is_discrete and action is not None else None
    if game.is_manual and is_discrete and len(controls) > MAX_ROWS:
        # List only single-key actions; the others are combinations of those keys.
        controls = [control for control in controls if len(control[1][1]) == 1] or controls
    columns = 1 if len(controls) <= MAX_ROWS else 2
    rows = min(math.ceil(len(controls) / columns), MAX_ROWS)
    cells = box._replace(height=min(box.height, rows * MAX_ROW_HEIGHT)).split_grid(columns, rows)
    # If the actions do not all fit, show the page that contains the selected one.
    offset = 0 if game.is_manual else (selected or 0) // len(cells) * len(cells)
    accent = AMBER if game.is_manual else BLUE

    for (index, (name, keys)), cell in zip(controls[offset:], cells, strict=False):
        is_active, y = index == selected or not is_discrete, cell.center[1]
        color, label_width = WHITE if is_active else GRAY, 48 if columns == 1 else 4
        name_width = cell.width * (4 if columns == 1 else 6) // 10
        canvas.draw_text(name, cell.x + 4, y, 14, color, limit=name_width - 8)
        track = Box(cell.x + name_width, y - 5, cell.width - name_width - label_width, 10)
        if game.is_manual:
            x = track.x
            for key in keys:
                x = canvas.draw_key(key, x, y, accent if is_active else GRAY) + 4
            continue

        start, end, label = 0.0, float(is_active), ""
        if not is_discrete:
            value = 0.0 if action is None else float(action[0, index].clamp(-1, 1))
            (start, end), label = sorted([0.5, (1 + value) / 2]), f"{value:+.0%}"
        elif scores:
            end, label = _compute_bar(scores, index)
        canvas.fill_box(track, TRACK, 3)
        left, right = (track.x + round(fraction * track.width) for fraction in (start, end))
        canvas.fill_box(track._replace(x=left, width=right - left), accent if is_active else DIM, 3)
        if columns == 1:
            canvas.draw_text(label, cell.right - 4, y, 13, color, 1, label_width - 6)


def _compute_bar(scores: ActionScores, index: int) -> tuple[float, str]:
    """Return the bar length in [0, 1] and the label of action `index`."""
    score, best = scores.values[index], max(scores.values)
    if scores.are_probabilities:
        return score, f"{score:.0%}"
    # The lower bound on the range keeps nearly equal Q-values from getting very different bars.
    value_range = max(best - min(scores.values), 0.04 * abs(best), 1e-6)
    return 1 - 0.9 * (best - score) / value_range, f"{score:.2f}"


def _draw_key_hints(canvas: Canvas, game: Game) -> None:
    x, y = MARGIN, HEIGHT + 8
    hints = {
        f"1-{min(len(game.inspector.modalities), 9)}".removesuffix("-1"): "sensors",
        BLACKOUT_KEY: "restore camera" if game.inspector.blacked_out else "black out camera",
        "enter": "let the agent play" if game.is_manual else "play yourself",
        "0": "hide the world" if game.force_render else "show the world",
        "tab": "pause",
        "backspace": "next episode",
        "esc": "quit",
    }
    if not game.has_blackout_key:
        del hints[BLACKOUT_KEY]
    for key, hint in hints.items():
        x = canvas.draw_text(hint, canvas.draw_key(key, x, y) + 6, y, 14, GRAY) + 16
