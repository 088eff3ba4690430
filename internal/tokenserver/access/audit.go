package access

import (
	"context"
	"io"
	"log/slog"
	"strings"
	"time"

	"github.com/sendling/sendling/internal/tokenserver/identity"
)

func newAuditHandler(w io.Writer) slog.Handler {
	return slog.NewJSONHandler(w, &slog.HandlerOptions{ReplaceAttr: func(_ []string, attr slog.Attr) slog.Attr {
		switch attr.Key {
		case slog.LevelKey:
			return slog.Attr{}
		case slog.MessageKey:
			attr.Key = "decision"
		}
		return attr
	}})
}

// Record writes the audit line of a verdict.
func (c *Caller) Record(v Verdict) {
	if v.Granted {
		c.record(c.id, true, slog.String("secret", v.canonical), slog.Int("grant", v.grant))
	} else {
		c.Refuse(v, "no grant covers it")
	}
}

// Refuse writes the audit line of a secret that is not given, whatever the verdict was.
func (c *Caller) Refuse(v Verdict, reason string) {
	c.record(c.id, false, slog.String("secret", clip(v.canonical)), slog.String("reason", reason))
}

func (c *Caller) recordBadCredential(id identity.Identity, err error) {
	c.record(id, false, slog.String("reason", clip(err.Error())))
}

func (c *Caller) record(id identity.Identity, granted bool, details ...slog.Attr) {
	decision, count, audit := "refused", c.door.refused, c.door.refusals
	if granted {
		decision, count, audit = "granted", c.door.granted, c.door.grants
	}
	count.Inc()
	line := slog.NewRecord(time.Now().UTC(), slog.LevelInfo, decision, 0)
	line.AddAttrs(details...)
	line.AddAttrs(slog.Any("caller", id), slog.String("listener", c.shown.Listener))
	if c.shown.Remote != "" {
		line.AddAttrs(slog.String("remote", c.shown.Remote))
	}
	// The writer reports what it loses.
	_ = audit.Handle(context.Background(), line)
}

// clip bounds text that a caller had a hand in.
func clip(text string) string {
	return strings.ToValidUTF8(text[:min(len(text), MaxNameLength)], "\ufffd")
}
