package statuspage

import (
	"path"
	"slices"
	"strings"
	"time"

	"github.com/sendling/sendling/internal/jwks"
	"github.com/sendling/sendling/internal/secret"
	"github.com/sendling/sendling/internal/telemetry/activity"
	"github.com/sendling/sendling/internal/xds"
)

// Report is all that the page shows. Its lists are never null in JSON.
type Report struct {
	Now     time.Time `json:"now"`
	Started time.Time `json:"started"`
	State   string    `json:"state"`
	// Waiting is what readiness waits for, and afterwards what is still missing.
	Waiting []string `json:"waiting"`

	Secrets       []Secret       `json:"secrets"`
	KeySets       []KeySet       `json:"key_sets"`
	Subscriptions []Subscription `json:"subscriptions"`
	Lockouts      []string       `json:"lockouts"`
	Upstreams     []Upstream     `json:"upstreams"`

	SampleSeconds float64            `json:"sample_seconds"`
	Samples       []activity.Sample  `json:"samples"`
	Refusals      []activity.Refusal `json:"refusals"`
	RefusalsTotal uint64             `json:"refusals_total"`
}

// Condition is the state of one row.
type Condition string

// The conditions.
const (
	OK Condition = "ok"
	// Idle is for what has not been needed yet.
	Idle    Condition = "idle"
	Waiting Condition = "waiting"
	// Degraded still serves, and Failing does not.
	Degraded Condition = "degraded"
	Failing  Condition = "failing"
)

// Secret is a token, a certificate or a CA bundle.
type Secret struct {
	Name      string    `json:"name"`
	Kind      string    `json:"kind"`
	Source    string    `json:"source"`
	Condition Condition `json:"condition"`
	Since     time.Time `json:"since,omitzero"`
	Expires   time.Time `json:"expires,omitzero"`
	Error     string    `json:"error,omitempty"`
}

// KeySet is the keys that verify one issuer's tokens.
type KeySet struct {
	Source    string    `json:"source"`
	Condition Condition `json:"condition"`
	KeyIDs    []string  `json:"key_ids"`
	Fetched   time.Time `json:"fetched,omitzero"`
	Stale     time.Time `json:"stale,omitzero"`
	Error     string    `json:"error,omitempty"`
}

// Subscription is one to a control plane or a file.
type Subscription struct {
	Type      string    `json:"type"`
	Names     []string  `json:"names"`
	Source    string    `json:"source"`
	Condition Condition `json:"condition"`
	Connected bool      `json:"connected"`
	Obstacle  string    `json:"obstacle,omitempty"`
	Version   string    `json:"version"`
	// Rejection is the message of the NACK, if the latest update got one.
	Rejection       string `json:"rejection,omitempty"`
	RejectedVersion string `json:"rejected_version,omitempty"`
}

// Facts are the proxy's state as its parts describe it.
type Facts struct {
	Started           time.Time
	State             string
	Waiting, Lockouts []string
	Secrets           []secret.Overview
	KeySets           []jwks.Overview
	Subscriptions     []xds.Status
	Upstreams         []Upstream
	Activity          *activity.Log
}

// NewReport passes every text that might quote a credential through redact.
func NewReport(f Facts, redact func(string) string) Report {
	refusals, total := f.Activity.Refusals()
	return Report{
		Now: time.Now().UTC(), Started: f.Started.UTC(), State: f.State,
		Waiting: each(f.Waiting, redact), Lockouts: each(f.Lockouts, redact), Upstreams: notNull(f.Upstreams),
		Secrets:       each(f.Secrets, func(o secret.Overview) Secret { return newSecret(o, f.Subscriptions, redact) }),
		KeySets:       each(f.KeySets, func(o jwks.Overview) KeySet { return newKeySet(o, redact) }),
		Subscriptions: each(f.Subscriptions, func(s xds.Status) Subscription { return newSubscription(s, redact) }),
		SampleSeconds: activity.Interval.Seconds(), Samples: notNull(f.Activity.Samples()),
		RefusalsTotal: total,
		Refusals: each(refusals, func(r activity.Refusal) activity.Refusal {
			r.Path, r.Reason, r.Detail = redact(r.Path), redact(r.Reason), redact(r.Detail)
			return r
		}),
	}
}

func each[From, To any](list []From, convert func(From) To) []To {
	converted := make([]To, len(list))
	for i, item := range list {
		converted[i] = convert(item)
	}
	return converted
}

func notNull[T any](list []T) []T { return append([]T{}, list...) }

func newSecret(o secret.Overview, subscriptions []xds.Status, redact func(string) string) Secret {
	s := Secret{Name: redact(o.Name), Kind: o.Kind, Source: o.Source, Since: o.Since.UTC(), Expires: o.Expires.UTC(), Error: o.Problem}
	if o.Discovered {
		if i := slices.IndexFunc(subscriptions, func(sub xds.Status) bool {
			return sub.TypeURL == xds.SecretType().URL() && slices.Contains(sub.Names, o.Name)
		}); i >= 0 {
			if s.Source += ", " + subscriptions[i].Source; s.Error == "" && !subscriptions[i].Connected {
				s.Error = subscriptions[i].Obstacle
			}
		}
	}
	switch {
	case o.Pending:
		s.Condition = Waiting
	case !o.Held || !o.Expires.IsZero() && o.Expires.Before(time.Now()):
		s.Condition = Failing
	case s.Error != "":
		s.Condition = Degraded
	default:
		s.Condition = OK
	}
	s.Source, s.Error = redact(s.Source), redact(s.Error)
	return s
}

func newKeySet(o jwks.Overview, redact func(string) string) KeySet {
	k := KeySet{Source: redact(o.Source), Condition: OK, KeyIDs: notNull(o.KeyIDs), Fetched: o.Fetched.UTC(), Stale: o.Stale.UTC()}
	switch held := len(o.KeyIDs) > 0; {
	case o.Err != nil && held:
		k.Condition, k.Error = Degraded, redact(o.Err.Error())
	case o.Err != nil:
		k.Condition, k.Error = Failing, redact(o.Err.Error())
	case !held:
		k.Condition = Idle
	}
	return k
}

func newSubscription(from xds.Status, redact func(string) string) Subscription {
	s := Subscription{
		Type: strings.TrimPrefix(path.Ext(from.TypeURL), "."), Names: notNull(from.Names), Source: redact(from.Source),
		Condition: OK, Connected: from.Connected, Version: from.Version,
	}
	if !from.Connected {
		s.Obstacle = redact(from.Obstacle)
	}
	if r := from.Rejection; r != nil {
		s.RejectedVersion, s.Rejection = r.Version, redact(r.Err.Error())
	}
	switch {
	case !from.Accepted && from.Rejection != nil:
		s.Condition = Failing
	case !from.Accepted:
		s.Condition = Waiting
	case from.Rejection != nil || !from.Connected:
		s.Condition = Degraded
	}
	return s
}
