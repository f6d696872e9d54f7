#pragma once

#include <cstdint>

#include "analyzer/ir/words.h"

// The choices that a recipe is made of. The order of enumerators means nothing.
namespace onnx_mem {

enum class Mode : std::uint8_t { Inference, Train };
template <>
inline constexpr auto kWords<Mode> =
    std::to_array<Word<Mode>>({{Mode::Inference, "inference"}, {Mode::Train, "train"}});

enum class Precision : std::uint8_t { Native, Fp32, Fp16, Bf16, Amp, Fp8, Int8, Int4 };
template <>
inline constexpr auto kWords<Precision> = std::to_array<Word<Precision>>({{Precision::Native, "native"},
                                                                          {Precision::Fp32, "fp32"},
                                                                          {Precision::Fp16, "fp16"},
                                                                          {Precision::Bf16, "bf16"},
                                                                          {Precision::Amp, "amp"},
                                                                          {Precision::Fp8, "fp8"},
                                                                          {Precision::Int8, "int8"},
                                                                          {Precision::Int4, "int4"}});

enum class Remat : std::uint8_t { None, Blocks, Auto, Min };
template <>
inline constexpr auto kWords<Remat> = std::to_array<Word<Remat>>(
    {{Remat::None, "none"}, {Remat::Blocks, "blocks"}, {Remat::Auto, "auto"}, {Remat::Min, "min"}});

enum class Optimizer : std::uint8_t {
  AdamW,
  Adam,
  Momentum,
  Sgd,
  RmsProp,
  Adafactor,
  Adam8Bit,
  Adam8BitAll,
  FusedAdamW
};
template <>
inline constexpr auto kWords<Optimizer> = std::to_array<Word<Optimizer>>({{Optimizer::AdamW, "adamw"},
                                                                          {Optimizer::FusedAdamW, "adamw-fused"},
                                                                          {Optimizer::Adam, "adam"},
                                                                          {Optimizer::Momentum, "momentum"},
                                                                          {Optimizer::Sgd, "sgd"},
                                                                          {Optimizer::RmsProp, "rmsprop"},
                                                                          {Optimizer::Adafactor, "adafactor"},
                                                                          {Optimizer::Adam8Bit, "adam8bit"},
                                                                          {Optimizer::Adam8BitAll, "adam8bit-all"}});

enum class Loss : std::uint8_t { CrossEntropy, Mse, Bce, Dice, DiceCe, Focal, None };
template <>
inline constexpr auto kWords<Loss> = std::to_array<Word<Loss>>({{Loss::CrossEntropy, "cross-entropy"},
                                                                {Loss::Mse, "mse"},
                                                                {Loss::Bce, "bce"},
                                                                {Loss::Dice, "dice"},
                                                                {Loss::DiceCe, "dice-ce"},
                                                                {Loss::Focal, "focal"},
                                                                {Loss::None, "none"}});

enum class AttentionKind : std::uint8_t { Auto, Fused, Masked, Math, Written };
template <>
inline constexpr auto kWords<AttentionKind> = std::to_array<Word<AttentionKind>>({{AttentionKind::Auto, "auto"},
                                                                                  {AttentionKind::Fused, "fused"},
                                                                                  {AttentionKind::Masked, "masked"},
                                                                                  {AttentionKind::Math, "math"},
                                                                                  {AttentionKind::Written, "written"}});

enum class BatchNormChoice : std::uint8_t { Auto, Restore, Keep };
template <>
inline constexpr auto kWords<BatchNormChoice> = std::to_array<Word<BatchNormChoice>>(
    {{BatchNormChoice::Auto, "auto"}, {BatchNormChoice::Restore, "restore"}, {BatchNormChoice::Keep, "keep"}});

enum class ActivationChoice : std::uint8_t { Auto, InPlace, Copy };
template <>
inline constexpr auto kWords<ActivationChoice> = std::to_array<Word<ActivationChoice>>(
    {{ActivationChoice::Auto, "auto"}, {ActivationChoice::InPlace, "inplace"}, {ActivationChoice::Copy, "copy"}});

enum class BufferChoice : std::uint8_t { Auto, Train };
template <>
inline constexpr auto kWords<BufferChoice> =
    std::to_array<Word<BufferChoice>>({{BufferChoice::Auto, "auto"}, {BufferChoice::Train, "train"}});

enum class Base : std::uint8_t { Native, Fp32, Fp16, Bf16, Int8, Nf4 };
template <>
inline constexpr auto kWords<Base> = std::to_array<Word<Base>>({{Base::Native, "native"},
                                                                {Base::Fp32, "fp32"},
                                                                {Base::Fp16, "fp16"},
                                                                {Base::Bf16, "bf16"},
                                                                {Base::Int8, "int8"},
                                                                {Base::Nf4, "nf4"}});

enum class Shard : std::uint8_t { None, Fsdp, Zero1, Zero2, Zero3 };
template <>
inline constexpr auto kWords<Shard> = std::to_array<Word<Shard>>({{Shard::None, "none"},
                                                                  {Shard::Fsdp, "fsdp"},
                                                                  {Shard::Zero1, "zero1"},
                                                                  {Shard::Zero2, "zero2"},
                                                                  {Shard::Zero3, "zero3"}});

// Early is before the forward pass or after the update; late is between the forward and the backward pass.
enum class ZeroGrad : std::uint8_t { Auto, Early, Late };
template <>
inline constexpr auto kWords<ZeroGrad> =
    std::to_array<Word<ZeroGrad>>({{ZeroGrad::Auto, "auto"}, {ZeroGrad::Early, "early"}, {ZeroGrad::Late, "late"}});

// Whether a transformer has Dropout where transformers usually have it.
enum class UsualDropout : std::uint8_t { Auto, Yes, No };

// Whether peft's prepare_model_for_kbit_training has made all that is not quantized float32.
enum class Kbit : std::uint8_t { Auto, Prepared, Plain };
template <>
inline constexpr auto kWords<Kbit> =
    std::to_array<Word<Kbit>>({{Kbit::Auto, "auto"}, {Kbit::Prepared, "prepared"}, {Kbit::Plain, "plain"}});

// Whether the sequences of a batch are padded to one length, so that attention needs a mask.
enum class Batches : std::uint8_t { Auto, Padded, Full };
template <>
inline constexpr auto kWords<Batches> =
    std::to_array<Word<Batches>>({{Batches::Auto, "auto"}, {Batches::Padded, "padded"}, {Batches::Full, "full"}});

// Who runs the training step. transformers' Trainer keeps nothing of the model's outputs but the loss.
enum class Loop : std::uint8_t { Own, Trainer };
template <>
inline constexpr auto kWords<Loop> = std::to_array<Word<Loop>>({{Loop::Own, "own"}, {Loop::Trainer, "trainer"}});

// The releases of PyTorch whose differences are known.
enum class Release : std::uint8_t { Auto, Older, Newer };
template <>
inline constexpr auto kWords<Release> =
    std::to_array<Word<Release>>({{Release::Auto, "auto"}, {Release::Older, "2.10"}, {Release::Newer, "2.16"}});

constexpr bool is_quantized(Precision precision) {
  return precision == Precision::Fp8 || precision == Precision::Int8 || precision == Precision::Int4;
}
constexpr bool is_unreduced(Precision precision) {
  return precision == Precision::Native || precision == Precision::Fp32;
}
constexpr bool is_adam(Optimizer optimizer) { return optimizer == Optimizer::AdamW || optimizer == Optimizer::Adam; }

}  // namespace onnx_mem
