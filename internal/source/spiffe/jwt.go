package spiffe

import (
	"context"
	"fmt"
	"slices"

	"github.com/spiffe/go-spiffe/v2/svid/jwtsvid"
	"github.com/spiffe/go-spiffe/v2/workloadapi"

	secretsv1 "github.com/sendling/sendling/api/secrets/v1"
	"github.com/sendling/sendling/internal/source"
)

func planJWT(c source.Context, cfg *secretsv1.SpiffeJwt) source.Plan {
	f := &jwtFetcher{endpoint: compileEndpoint(c, cfg.GetSocket())}
	f.params.Subject = compileID(c.Field("id"), cfg.GetId())
	audiences := cfg.GetAudiences()
	if len(audiences) == 0 || slices.Contains(audiences, "") {
		c.Field("audiences").Fail("a JWT-SVID needs an audience, and none may be empty", "list whom the token is for, as in [billing]")
		return source.Plan{}
	}
	f.params.Audience, f.params.ExtraAudiences = audiences[0], audiences[1:]
	return source.Plan{Gives: source.Text, Fetch: f.fetch, Close: f.close}
}

type jwtFetcher struct {
	endpoint endpoint
	params   jwtsvid.Params
	// client is nil until the first fetch.
	client *workloadapi.Client
}

func (f *jwtFetcher) fetch(ctx context.Context) (value *source.Value, err error) {
	if f.client == nil {
		if f.client, err = f.endpoint.connect(ctx); err != nil {
			return nil, err
		}
	}
	ctx, cancel := context.WithTimeout(ctx, callTimeout)
	defer cancel()
	svid, err := f.client.FetchJWTSVID(ctx, f.params)
	if err != nil {
		return nil, f.endpoint.explain(err)
	}
	if want := f.params.Subject; !want.IsZero() && svid.ID != want {
		return nil, f.endpoint.explain(fmt.Errorf("a token of %s in place of %s", svid.ID, want))
	}
	return source.NewText(svid.Marshal(), svid.Expiry), nil
}

func (f *jwtFetcher) close() {
	if f.client != nil {
		_ = f.client.Close()
	}
}
