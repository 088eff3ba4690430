package runtimekeys

import (
	"math"
	"math/rand/v2"
	"slices"
	"sync/atomic"

	corev3 "github.com/envoyproxy/go-control-plane/envoy/config/core/v3"
	typev3 "github.com/envoyproxy/go-control-plane/envoy/type/v3"
	"google.golang.org/protobuf/types/known/structpb"

	"github.com/sendling/sendling/internal/compile"
)

// cell is 64 bits that follow a key.
type cell struct {
	fallback uint64
	// current is nil if no key is named.
	current *atomic.Uint64
}

func (c cell) load() uint64 {
	if c.current == nil {
		return c.fallback
	}
	return c.current.Load()
}

// follow keeps a cell at the key's value until s is released. A value that parse refuses
// counts as none, as in Envoy.
func follow(s compile.Scope, key string, fallback uint64, parse func(*structpb.Value) (uint64, bool)) cell {
	if key == "" || s.Runtime() == nil {
		return cell{fallback: fallback}
	}
	current := new(atomic.Uint64)
	s.OnRelease(s.Runtime().Follow([]string{key}, func(values []*structpb.Value) {
		bits, ok := parse(values[0])
		if !ok {
			bits = fallback
		}
		current.Store(bits)
	}))
	return cell{current: current}
}

// UintValue is a whole number that the runtime may override. The zero value is always 0.
type UintValue struct{ cell cell }

// Uint follows key until s is released. With an empty key the value is always fallback.
func Uint(s compile.Scope, key string, fallback uint64) UintValue {
	return UintValue{follow(s, key, fallback, parseUint)}
}

// Load takes no lock.
func (v UintValue) Load() uint64 { return v.cell.load() }

// UintsValue is several whole numbers that are always seen to change together.
type UintsValue struct{ current *atomic.Pointer[[]uint64] }

// Uints follows keys, each with the fallback of the same index, until s is released.
func Uints(s compile.Scope, keys []string, fallbacks []uint64) UintsValue {
	v := UintsValue{new(atomic.Pointer[[]uint64])}
	v.current.Store(&fallbacks)
	if len(keys) == 0 || s.Runtime() == nil {
		return v
	}
	s.OnRelease(s.Runtime().Follow(keys, func(values []*structpb.Value) {
		numbers := slices.Clone(fallbacks)
		for i, value := range values {
			if n, ok := parseUint(value); ok {
				numbers[i] = n
			}
		}
		v.current.Store(&numbers)
	}))
	return v
}

// Load takes no lock. The caller must not change the slice.
func (v UintsValue) Load() []uint64 { return *v.current.Load() }

// FloatValue is a finite number that the runtime may override. The zero value is always 0.
type FloatValue struct{ cell cell }

// Float follows key until s is released. With an empty key the value is always fallback.
func Float(s compile.Scope, key string, fallback float64) FloatValue {
	return FloatValue{follow(s, key, math.Float64bits(fallback), func(value *structpb.Value) (uint64, bool) {
		f, ok := parseFloat(value)
		return math.Float64bits(f), ok
	})}
}

// Load takes no lock.
func (v FloatValue) Load() float64 { return math.Float64frombits(v.cell.load()) }

// Share is a part of all requests, in millionths.
type Share uint64

const whole Share = 1_000_000

func shareOf(fraction *typev3.FractionalPercent) Share {
	return min(whole, Share(fraction.GetNumerator())*(whole/Share(Denominator(fraction))))
}

// Denominator returns a FractionalPercent's denominator as a number.
func Denominator(fraction *typev3.FractionalPercent) uint64 {
	switch fraction.GetDenominator() {
	case typev3.FractionalPercent_TEN_THOUSAND:
		return 10_000
	case typev3.FractionalPercent_MILLION:
		return 1_000_000
	}
	return 100
}

// Includes reports whether the request that drew this random number is in the share.
func (s Share) Includes(random uint64) bool { return Share(random)%whole < s }

// FractionValue is a share that the runtime may override. The zero value is always none.
type FractionValue struct{ cell cell }

// Fraction follows cfg's key until s is released. The key may hold a FractionalPercent, or
// a whole number, which is a percentage whatever the default's denominator is.
func Fraction(s compile.Scope, cfg *corev3.RuntimeFractionalPercent) FractionValue {
	return FractionValue{follow(s, cfg.GetRuntimeKey(), uint64(shareOf(cfg.GetDefaultValue())), parseShare)}
}

// Load takes no lock.
func (v FractionValue) Load() Share { return Share(v.cell.load()) }

// FractionOr is [Fraction], with a key and a percentage that apply if cfg is nil.
func FractionOr(s compile.Scope, cfg *corev3.RuntimeFractionalPercent, key string, percent uint32) FractionValue {
	if cfg == nil {
		cfg = &corev3.RuntimeFractionalPercent{RuntimeKey: key, DefaultValue: &typev3.FractionalPercent{Numerator: percent}}
	}
	return Fraction(s, cfg)
}

// Draw reports whether one more request, picked at random, is in the share.
func (v FractionValue) Draw() bool { return v.Load().Includes(rand.Uint64()) }

// BoolValue is a switch that the runtime may override. The zero value is always off.
type BoolValue struct{ cell cell }

// Bool follows key until s is released. With an empty key the value is always fallback.
func Bool(s compile.Scope, key string, fallback bool) BoolValue {
	return BoolValue{follow(s, key, bit(fallback), parseBool)}
}

// Flag is [Bool] for a RuntimeFeatureFlag, which is on unless it says otherwise.
func Flag(s compile.Scope, cfg *corev3.RuntimeFeatureFlag) BoolValue {
	return Bool(s, cfg.GetRuntimeKey(), compile.Bool(cfg.GetDefaultValue(), true))
}

// Load takes no lock.
func (v BoolValue) Load() bool { return v.cell.load() != 0 }
