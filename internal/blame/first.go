package blame

import "errors"

// MostShown bounds the problems that are reported of one file.
const MostShown = 100

// JoinFirst joins at most [MostShown] errors, and says so if there are more.
func JoinFirst(errs []error) error {
	if len(errs) > MostShown {
		errs = append(errs[:MostShown:MostShown], errors.New("there are more problems; mend these, and check again"))
	}
	return errors.Join(errs...)
}
