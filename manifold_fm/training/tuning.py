"""The tuned numbers of the recipe."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Tuning:
    """The numbers from which `make_recipe` plans, each with what it trades.

    "Grid" is the network for up to three dimensions, and "MLP" the one for more, or for features.
    Spans of log SNR are in nats: 0.7 halves the noise level.
    """

    # The path
    first_stage: float = 1.4  # Longer leaves more to geodesics, whose targets are noisier.
    first_stage_on_creases: float = 2.6  # Shorter lets the blur walk through a mesh's corridors.
    vertex_log_snr: float = 3.2  # Of a base on vertices. Higher shows the noise of its draws.
    least_second_stage: float = 0.8  # Lower saves time on smooth data, and leaves disc edges.
    most_log_snr: float = 13.0  # Higher resolves finer detail, until float32 rounds it away.
    last_noise: float = 0.7  # Of the finest kernels. Lower is sharper, and spreads training thin.
    finest_kernels: float = 0.05  # The quantile that counts as finest. Lower trusts fewer rows.
    weight_floor: float = 0.1  # Of the mean rate of λ. Lower weighs the schedule's rest more.

    # The smoothing
    kernel_rows: int = 500  # An MLP's kernels shrink past this. Lower is sharper, and overfits.
    kernel_row_power: float = 0.25  # How fast they shrink with more rows,
    kernel_dim_power: float = 0.75  # and with more than three dimensions.
    conditional_kernel_share: float = 0.1  # Higher blurs what features say, and overfits less.
    wider_draws: float = 0.25  # More keeps an MLP from learning lonely rows, and blurs.
    wider_factor: float = 3.5  # The same, by how much wider those draws are.
    mixture_seconds: float = 15.0  # More buys components, on one typical core.
    low_dim_mixture_seconds: float = 3.0  # The same in up to three dimensions, where a grid wins.

    # The network: larger fits more, and is slower to train and to solve.
    width: int = 128
    layers: int = 6
    wide_dim: int = 16  # Above this, width pays more than layers.
    wide_width: int = 256
    wide_layers: int = 3
    grid_width: int = 64  # The table does most of the work. Long runs get `width`.
    grid_layers: int = 2
    long_run_draws: float = 1e8  # What counts as long.
    grid_levels: int = 2  # Read at each point. More blend scales better, at a look-up each.
    cells_per_patch: float = 4.0  # For each nat of log SNR squared. Fewer collide in the hash.
    cells_per_batch_row: int = 64  # A cap, since every step updates the whole table.
    least_cells: int = 2**14
    most_cells: int = 2**21
    waves: int = 32  # Fourier features, in up to three dimensions.
    sharpest_wave: float = 4.0  # Their top frequency. Higher resolves more, and adds noise.
    grid_sharpest_wave: float = 8.0
    first_log_snr_on_creases: float = 1.5  # Higher shows the network a mesh's walls from t = 0.

    # The budget, in rows drawn: more is a better fit, later.
    grid_draws: float = 9000  # For each patch of the data, and each nat of log SNR.
    patch_power: float = 0.75  # Under 1, since patches share what the layers learn.
    mlp_draws: float = 10_000  # For each √row, and each nat of the second stage squared.
    least_mlp_stage: float = 3.0  # A shorter second stage counts as this long.
    least_draws: float = 1.5e6
    most_grid_draws: float = 5e7  # These two are a few minutes on one core.
    most_mlp_draws: float = 2e7
    crease_cost: float = 6.0  # Those caps are divided by the relative cost of a row: on a mesh,
    fourth_feature_cost: float = 2.0  # where a grid has four coordinates,
    wide_cost: float = 2.0  # in the wide network,
    cost_per_number: float = 0.01  # and for each stored number's geometry.
    extra_draws: float = 4.0  # The multiple that `max_seconds` allows. More may overfit.
    least_steps: int = 2500  # Batches shrink to allow so many. Small ones waste time in Python.
    least_batch: int = 512
    grid_batch: int = 8192  # Every step updates the whole table, which a large batch pays for.
    mlp_batch: int = 2048
    crease_batch: int = 1024  # Fewer rows are affordable there, and steps matter more.
    gpu_batch_factor: int = 8  # Larger fills a GPU, and waits longer for the CPU's draws.
    encoder_cost: float = 8.0  # The cap is divided by this with your own encoder,
    encoder_batch: int = 512  # whose activations need a smaller batch.
    rival_draws: float = 0.15  # The cap's share after a conditional mixture, which it seldom beats.
    rival_information: float = 1.75  # Nats a dimension. A flow loses where a condition tells more.

    # The conditional mixture
    summary_width: int = 64  # Of the layers that read features. Larger is slower, and overfits.
    wide_summary_width: int = 128  # Above `wide_dim`, for the summary and for `head_width`.
    summary_layers: int = 3
    head_width: int = 24  # The components share these numbers. More lets each fit its own noise.
    masked_width: int = 96  # Of the layers that read earlier coordinates.
    masked_layers: int = 2
    mixed_components: int = 96  # For all coordinates, and 2 to 16 each. More fit finer shapes.
    most_anchors: int = 90  # More follow more modes, and each then learns from fewer rows.
    rows_per_component: int = 60  # Fewer overfit,
    rows_per_anchor: int = 200  # and an anchor's law has more to fit.
    head_penalty: float = 0.3  # 1 is the variational bound, which prunes too soon. 0 overfits.
    feature_penalty: float = 0.08  # Higher copes with more idle features, and drops weak ones.
    prior_rows: float = 250.0  # The weight decay is this over the rows. More is smoother.
    likelihood_batch: int = 256  # Larger wastes less time in Python, and takes fewer steps.
    likelihood_rate: float = 1e-2  # As `learning_rate`.
    heat_steps: int = 600  # For each candidate. More choose better, and waste more.
    final_epochs: int = 120  # For the winner, unless it stops gaining. More is better, later.
    least_final_steps: int = 1000
    most_final_steps: int = 12_000  # Under a minute on one core.
    final_patience: int = 8  # As `patience`.

    # Chains and clouds
    chain_width: int = 96  # Of the mixture's LSTM. Larger is slower, and overfits.
    chain_head_width: int = 32  # As `head_width`.
    piece_length: int = 128  # Longer pieces teach longer memory, and make batches less varied.
    chain_batch: int = (
        2048  # In elements. Larger wastes less time in Python, and takes fewer steps.
    )
    chain_batches: int = 40  # In an epoch at least, so small data takes smaller ones,
    least_chain_batch: int = 256  # down to this.
    chain_epochs: int = 60  # More is better on simulated data, and overfits real data.
    most_chain_steps: int = 3000  # About a minute on two cores.
    chain_rate: float = 1e-2  # As `learning_rate`.
    chain_prior_elements: float = 10_000.0  # The weight decay is this over the elements.
    dropout_per_nat: float = 4.0  # By which training rows lead, a dimension. More acts sooner,
    most_dropout: float = 0.2  # and more overfits less, and blurs.
    most_guide_steps: int = 2000  # More fill in gaps with fewer particles.
    element_width: int = 96  # Of the flow's field.
    element_layers: int = 5  # They reach 31 places along a chain.
    element_epochs: int = 400  # More than the mixture's, since each brings new noise.
    most_element_steps: int = 5000  # A few minutes.
    element_last_noise: float = 0.02  # Of the finest step or gap. Lower spreads training thin.
    most_paired: int = 64  # Larger clouds get no network for each pair, which costs L².

    # The optimiser
    learning_rate: float = 1e-2  # Higher learns sooner, and is less stable.
    own_learning_rate: float = 3e-3  # The same for your own field or network, under AdamW.
    init_learning_rate: float = 0.3  # A share, under `init`. Higher adapts sooner, and forgets.
    weight_decay: float = 0.03  # Of an MLP. Higher overfits less, and is blurrier.
    patience: int = 5  # Validations without a gain. More outlasts a plateau, and takes longer.
