from callgrove.cli import app

app(prog_name="callgrove")
