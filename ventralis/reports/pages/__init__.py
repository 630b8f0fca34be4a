"""The report pages of the tasks and studies.

A page is the module named by `study` in `metrics.json`, or else by `task`. It defines one function:

    def build_page(run: RunDirectory) -> Page:
        scores = run.read_table("scores.csv")
        figure, axes = create_figure()
        axes[0, 0].plot(scores["layer"], scores["r"])
        plot = Plot("layers", figure, scores[["layer", "r"]], "Held-out r of each layer.")
        return Page(
            title="Spike trajectories",
            headline={"Mean r": format_value(run.metrics["mean_r"])},
            sections=[Section("Layers", [plot, Table(scores), Text("...")])],
            methods=[f"Features came from {describe_backbones(run)}."],
            citations=[citations.RIDGE, "Author A (2020). Title. Journal 1, 2-3."],
        )

The blocks are in `reports.blocks`, and the figure helpers in `reports.style`. A page is imported on
demand, so it may import Matplotlib at module level, and it is built under the shared style. All its
strings are plain text, never HTML or mathtext.

The writer saves the figures, and adds the parts that every report has, from `metrics.json`:

    simulated        If true, a banner, and a label on every figure and its numbers
    model.backbones  The same for those with untrained weights, and the networks' citations
    left_out         {item type: {reason: count or names}} or {item type: [names]}
    versions         {package: version}
"""
