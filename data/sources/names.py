"""Finding the utterance that a line of another file names, by its id or by its audio file."""

from collections import defaultdict

from cpc_speech.data.entry import is_audio
from cpc_speech.data.sources.repeats import safe_id
from cpc_speech.data.table import Table

DEPTH = 3  # parts of a path that must agree, since the folders above them differ between machines


class UtteranceNames:
    def __init__(self, table: Table) -> None:
        self.table = table
        self.by_id = {name: row for row, name in enumerate(table.id.tolist())}
        self.by_depth: dict[int, dict[str, list[int]]] = {}

    def rows(self, name: str) -> list[int]:
        """Every row that the name fits. A path need not be whole, nor have the audio's suffix."""
        if name in self.by_id:
            return [self.by_id[name]]
        if safe_id(name) in self.by_id:
            return [self.by_id[safe_id(name)]]
        path = name.replace("\\", "/").removeprefix("./")
        path = _without_suffix(path) if is_audio(path) else path
        parts = path.split("/")[-DEPTH:]
        rows = self._by_ending(len(parts)).get("/".join(parts), [])
        if len(rows) > 1 and path.count("/") >= DEPTH:
            return [row for row in rows if _without_suffix(self.table.file[row]).endswith(path)] or rows
        return rows

    def _by_ending(self, depth: int) -> dict[str, list[int]]:
        if depth not in self.by_depth:
            endings = defaultdict(list)
            for row, file in enumerate(self.table.file.tolist()):
                endings["/".join(_without_suffix(file).split("/")[-depth:])].append(row)
            self.by_depth[depth] = endings
        return self.by_depth[depth]


def _without_suffix(file: str) -> str:
    return file.rpartition(".")[0] or file
