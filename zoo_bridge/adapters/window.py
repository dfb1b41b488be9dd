"""The window of `render_mode="human"`."""

from typing import Any

import numpy as np

from zoo_bridge.core.errors import import_extra


class Window:
    """Shows frames at a steady rate. It opens with the first one."""

    def __init__(self, title: str, fps: int) -> None:
        self._title, self._fps = title, fps
        self._clock: Any = None
        self._pygame()

    @staticmethod
    def _pygame() -> Any:
        return import_extra("pygame", "render", 'render_mode="human"')

    def show(self, frame: np.ndarray) -> None:
        pygame = self._pygame()
        picture = pygame.surfarray.make_surface(frame.swapaxes(0, 1))
        screen = pygame.display.get_surface()
        if screen is None or screen.get_size() != picture.get_size():
            pygame.display.init()
            screen = pygame.display.set_mode(picture.get_size())
        if self._clock is None:
            pygame.display.set_caption(self._title)
            self._clock = pygame.time.Clock()
        screen.blit(picture, (0, 0))
        pygame.event.pump()
        pygame.display.flip()
        self._clock.tick(self._fps)

    def close(self) -> None:
        if self._clock is not None:
            self._clock = None
            self._pygame().display.quit()

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_clock": None}
