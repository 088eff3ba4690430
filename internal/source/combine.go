package source

import (
	"context"
	"errors"
	"slices"
	"strings"
	"time"

	secretsv1 "github.com/sendling/sendling/api/secrets/v1"
	"github.com/sendling/sendling/internal/compile"
	"github.com/sendling/sendling/internal/secret/renewal"
)

// combiners are the sources that only make something of others.
func combiners() []Driver {
	return []Driver{
		NewDriver("first_of", planFirstOf),
		NewDriver("certificate", planKeyPair),
		NewDriver("ca_bundle", func(c Context, cfg *secretsv1.Source) Plan {
			c.Input(cfg)
			return bundleOf(c.Scope, c.inputs[0])
		}),
	}
}

func planKeyPair(c Context, cfg *secretsv1.KeyPair) Plan {
	chain := c.Field("cert").Text(cfg.GetCert())
	key := chain
	if cfg.GetKey() != nil {
		key = c.Field("key").Text(cfg.GetKey())
	}
	return converted(Certificate, func(values ...*Value) (*Value, error) {
		return ParseCertificate([]byte(values[0].Text()), []byte(values[1].Text()))
	}, chain, key)
}

func bundleOf(s compile.Scope, input *running) Plan {
	if input.kind == Certificate && !input.plan.HasRoots {
		s.Fail("this certificate comes without its CA", "give the CA bundle's own source")
		return Plan{}
	}
	return converted(Bundle, func(values ...*Value) (*Value, error) {
		switch input.kind {
		case Text:
			return ParseBundle([]byte(values[0].Text()))
		case Certificate:
			return NewBundle(values[0].Roots())
		}
		return values[0], nil
	}, input.Feed)
}

// converted follows its inputs, and keeps its last good value unless one of them is [Gone].
// Empty text is a mistake in PEM rather than a way to withdraw it.
func converted(gives Kind, convert func(...*Value) (*Value, error), inputs ...*Feed) Plan {
	return Plan{Gives: gives, Follow: func(ctx context.Context, sink Sink) {
		sink.Derive(ctx, func(func()) {
			values := make([]*Value, len(inputs))
			for i, input := range inputs {
				var err error
				if values[i], err = input.Need(); err == nil {
					continue
				}
				if _, gone := errors.AsType[goneError](err); gone {
					sink.Withdraw(err)
				} else {
					sink.Fail(err)
				}
				return
			}
			sink.Report(convert(values...))
		})
	}}
}

func planFirstOf(c Context, cfg *secretsv1.Alternatives) Plan {
	c = c.Field("sources")
	if len(cfg.GetSources()) == 0 {
		c.Fail("the list is empty", "give the sources in the order of preference")
		return Plan{}
	}
	alternatives := make([]*Feed, len(cfg.GetSources()))
	hasRoots := true
	c.mayLack = true
	for i, alternative := range cfg.GetSources() {
		alternatives[i] = c.Index(i).Input(alternative)
		hasRoots = hasRoots && c.inputs[i].plan.HasRoots
		if first := alternatives[0].kind; first != "" {
			Expect(c.Scope.Index(i), alternatives[i], first)
		}
	}
	// It can do without a cluster if any alternative can.
	c.through = slices.DeleteFunc(c.through, func(cluster string) bool {
		return slices.ContainsFunc(c.inputs, func(input *running) bool { return !slices.Contains(input.through, cluster) })
	})
	return Plan{Gives: alternatives[0].kind, HasRoots: hasRoots, Follow: func(ctx context.Context, sink Sink) {
		var handover *time.Timer
		stop := func() {
			if handover != nil {
				handover.Stop()
			}
		}
		defer stop()
		sink.Derive(ctx, func(again func()) {
			stop()
			chosen, err := choose(alternatives)
			if err != nil {
				sink.empty(err)
				return
			}
			if chosen != sink.feed.value.Load() {
				sink.Set(chosen)
			}
			if left, ends := chosen.untilHandover(); ends && left > 0 {
				handover = time.AfterFunc(left, again)
			}
		})
	}}
}

// choose prefers the first value that is not about to expire, so that no gap opens between two.
func choose(alternatives []*Feed) (*Value, error) {
	var fading *Value
	var lacks lackOfAlternatives
	for _, alternative := range alternatives {
		value, err := alternative.Need()
		if err != nil {
			lacks = append(lacks, err)
		} else if left, ends := value.untilHandover(); !ends || left > 0 {
			return value, nil
		} else if fading == nil || value.expires.After(fading.expires) {
			fading = value
		}
	}
	if fading == nil {
		return nil, lacks
	}
	return fading, nil
}

// untilHandover returns the time until the value's last tenth, or last second if that is less.
func (v *Value) untilHandover() (left time.Duration, ends bool) {
	return renewal.Left(v.expires) - min(v.expires.Sub(v.received)/10, time.Second), !v.expires.IsZero()
}

// lackOfAlternatives is errors.Join on one line.
type lackOfAlternatives []error

func (l lackOfAlternatives) Unwrap() []error { return l }

func (l lackOfAlternatives) Error() string {
	reasons := make([]string, len(l))
	for i, err := range l {
		reasons[i] = err.Error()
	}
	return strings.Join(reasons, "; ")
}
