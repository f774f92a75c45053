//! Tests of the `train-hybrid` binary as a user runs it. They share one test binary, because each link is slow.

mod adapting;
mod background;
mod chats;
mod commands;
mod comparing;
mod data;
#[cfg(unix)]
mod disks;
mod distilling;
mod expert_models;
mod experts;
mod fitting;
mod formats;
mod fp8;
mod generating;
mod gguf;
mod handing_on;
#[cfg(feature = "hub")]
mod hub;
mod hybridising;
mod inspecting;
mod keeping;
mod layouts;
mod leaks;
mod library;
mod long_chats;
#[cfg(feature = "hub")]
mod mock_hub;
mod muon;
mod new_rows;
mod packing;
mod preferences;
#[cfg(target_os = "linux")]
mod quantising;
mod ranks;
mod refusals;
mod reports;
mod resuming;
mod sandbox;
mod saving;
#[cfg(unix)]
mod signals;
mod splits;
mod sweeps;
mod tasks;
mod token_rows;
mod training;
mod transformers;
mod tuning;
